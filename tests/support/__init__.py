"""What the tests share: model builders, peers and references."""
