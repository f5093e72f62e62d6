"""Fine-tuning a model on labelled structures."""
