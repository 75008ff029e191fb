"""The module engine: any ``nn.Module`` and loss, trained by torch itself."""
