"""Runs a TorchScript `model.pt`, or a `model.pt2` from `torch.export`, under PyTorch."""
