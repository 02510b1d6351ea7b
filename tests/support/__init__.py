"""What the tests share: real processes, plain PyTorch references, small models and a simulated device."""
