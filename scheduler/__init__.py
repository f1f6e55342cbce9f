"""Devices and their back ends, ranks and transports."""
