"""A user's module. The recorder runs this text as a main program, so exports hold it whole."""

from torch import nn

from orca.table import TableInput


class Shallow(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.inputs = TableInput(config["encoder"])
        self.head = nn.Linear(self.inputs.out_features, len(config["classes"]))

    def forward(self, numbers, categories, tags):
        return self.head(self.inputs(numbers, categories, tags=tags).tanh())
