"""Healing a language model against slips that have no attacker."""
