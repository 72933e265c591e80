"""Linear calibration (GREG) regularizer."""
