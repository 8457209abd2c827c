"""Read the exports of annotation tools, and present their boxes and polygons as crops."""
