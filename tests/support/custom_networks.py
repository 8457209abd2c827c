"""Source files of users' own networks, which tests write into a workspace."""

import textwrap

NETWORK_NAME = "my_lab.networks:create_network"
# As a researcher would write it: with `view`, one ReLU for all layers, and a module beside it.
SOURCE_FILES = {
    "my_lab/__init__.py": "",
    "my_lab/networks.py": """
        from torch import nn

        from my_blocks import create_block


        class Classifier(nn.Module):
            def __init__(self, num_classes, width):
                super().__init__()
                activation = nn.ReLU()
                self.features = nn.Sequential(
                    *create_block(3, width, activation),
                    *create_block(width, 2 * width, activation),
                    nn.Conv2d(2 * width, 2 * width, 3, stride=2, padding=1),
                    activation,
                    nn.AdaptiveMaxPool2d(2),
                )
                self.head = nn.Linear(8 * width, num_classes)

            def forward(self, x):
                return self.head(self.features(x).view(x.size(0), -1))


        def create_network(num_classes, width=16):
            return Classifier(num_classes, width)
    """,
    "my_blocks.py": """
        from torch import nn


        def create_block(in_channels, out_channels, activation):
            convolution = nn.Conv2d(in_channels, out_channels, 3, stride=2, padding=1)
            return convolution, nn.BatchNorm2d(out_channels), activation
    """,
}


def write_source_files(directory, sources_by_path=SOURCE_FILES):
    for relative_path, source in sources_by_path.items():
        path = directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source).lstrip())


def change_architecture(directory):
    """Edit the module that the network imports, so that earlier weights no longer fit."""
    path = directory / "my_blocks.py"
    path.write_text(path.read_text().replace("3, stride=2, padding=1", "5, stride=2, padding=2"))
