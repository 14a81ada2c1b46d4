"""The images and videos of chats: from a record's references, through the cache, to the pixels of a pass."""
