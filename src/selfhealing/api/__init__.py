"""What a plugin sees: protocols, value types, errors and hook specifications."""
