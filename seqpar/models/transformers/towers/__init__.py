"""The towers of a model: what turns images, frames and sounds into features, before the text's first layer."""
