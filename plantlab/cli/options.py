"""Options that several commands share."""

from typing import Annotated

from typer import Option

DataOption = Annotated[
    str | None,
    Option(
        "--data",
        metavar="SOURCE",
        help="Add these photos first: a folder, an archive or an s3:// prefix.",
    ),
]
LabelsOption = Annotated[
    str | None, Option("--labels", metavar="FILE", help="A sheet with each photo's class.")
]
BoxesOption = Annotated[
    str | None,
    Option("--boxes", metavar="PATH", help="A file or folder of boxes, if the source lacks it."),
]
DomainOption = Annotated[
    str | None, Option("--domain", metavar="NAME", help="Where they were taken, such as field.")
]
GroupColumnOption = Annotated[
    str | None,
    Option("--group-column", metavar="HEADER", help="The column or box attribute of ids, or none."),
]
LabelColumnOption = Annotated[
    str | None,
    Option(
        "--label-column",
        metavar="HEADER",
        help="The sheet's column of classes, or its 0/1 columns as A,B,C.",
    ),
]
FileColumnOption = Annotated[
    str | None,
    Option("--file-column", metavar="HEADER", help="The sheet's column of photo file names."),
]
EncodingOption = Annotated[
    str | None,
    Option(
        "--encoding",
        metavar="NAME",
        help="The sheet's text encoding, such as gbk; detected by default.",
    ),
]
PresetOption = Annotated[
    str | None,
    Option("--preset", metavar="NAME", help="default, quick, paper, or your own in params.yaml."),
]
ModelOption = Annotated[
    str,
    Option("--model", metavar="NAME", help="An alias, such as best-ea-hfa, or a version number."),
]
OverridesOption = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a setting, such as train.epochs=3."),
]
