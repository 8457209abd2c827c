"""Classes, leaf ids, domains and splits, read from directory names and annotation files."""
