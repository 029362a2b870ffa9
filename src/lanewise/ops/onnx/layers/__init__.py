"""The layers of networks that are no plain product or convolution."""
