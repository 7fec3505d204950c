"""Saves a TorchScript function that calls one attention kernel."""

import sys

import torch

kernel, path = sys.argv[1:]
options = "" if "flash" in kernel else ", None, True"
torch.jit.CompilationUnit(f"def attend(q, k, v):\n    return torch.{kernel}(q, k, v{options})[0]\n").attend.save(path)
