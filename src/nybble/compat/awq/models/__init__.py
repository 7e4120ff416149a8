"""The model classes, under the paths that AutoAWQ gives them."""
