"""Layer and RMS norm across a strided axis, such as the channels of a channels-first tensor."""
