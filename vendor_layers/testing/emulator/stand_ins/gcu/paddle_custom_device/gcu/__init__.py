"""The vendor keeps its operators in `paddle_custom_device.gcu.ops`."""
