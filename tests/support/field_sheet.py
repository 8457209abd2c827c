"""A sheet that gives the synthetic sample farms, severity grades and some second labels."""

import csv

from tests.support.training import CLASSES

FARMS = ("Hill", "lake", "river")
GRADES = ("mild", "none", "severe", "moderate")  # of each of CLASSES
# Every image of the first class is given the second too.
COMBINED_CLASSES = (CLASSES[2], CLASSES[3])


def write_field_sheet(sample_directory, path):
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["photo", "label", "Farm", "Severity"])
        for index, image_path in enumerate(sorted(sample_directory.glob("*/*"))):
            name = image_path.parent.name
            writer.writerow(
                [
                    image_path.relative_to(sample_directory),
                    ";".join(COMBINED_CLASSES) if name == COMBINED_CLASSES[0] else name,
                    FARMS[index % len(FARMS)],
                    GRADES[CLASSES.index(name)],
                ]
            )
    return path
