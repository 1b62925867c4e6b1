"""The code that runs plugins. Each folder is one of the product's jobs."""
