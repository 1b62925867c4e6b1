"""Built-in plugins. Each subpackage registers its own through an entry point."""
