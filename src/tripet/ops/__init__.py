"""What a backend provides, and the physics that the backends share."""
