"""The compiled CPU kernel behind the fused trainer. docs/kernel.md explains how it fits."""
