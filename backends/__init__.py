"""The built-in backends. Import them as `vendor_layers.backends`, never as `backends`."""
