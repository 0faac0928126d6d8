"""A detector for the ZMQ plugin of Frigate, the video recorder."""
