"""softmax(queries @ keys.T) @ values, without the matrix of scores."""
