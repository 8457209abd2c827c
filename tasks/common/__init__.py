"""Utilities that every other package of `tasks` may import."""
