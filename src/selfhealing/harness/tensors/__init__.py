"""The modality of images, signals and rows of tables."""
