"""What every layer shares at run time: agreement between ranks, random streams, handles and opaque ops."""
