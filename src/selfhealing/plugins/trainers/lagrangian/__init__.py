"""Trainers that descend on a Lagrangian: the loss plus weighted requirements."""
