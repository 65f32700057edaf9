"""The networks of image pipelines: denoisers, text encoders and autoencoders."""
