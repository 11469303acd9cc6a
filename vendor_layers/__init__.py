"""The device-backend layer for PaddlePaddle."""
