"""Use of a trained model: loading it, and classifying files."""
