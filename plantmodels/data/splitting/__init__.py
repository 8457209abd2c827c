"""Stratified assignment of groups to splits."""
