"""The command line: MIOpenDriver's convolution lines, logs of them, devices and caches."""
