"""PLTransformer: a symmetric multi-scale convolutional transformer."""
