"""A user's module that sets a signal handler as it is imported."""

import signal

import torch

signal.signal(signal.SIGUSR2, signal.SIG_IGN)


def model(config):
    signal.raise_signal(signal.SIGUSR2)
    return torch.nn.Linear(4, 1)
