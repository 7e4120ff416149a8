"""Back ends run Plans. They know no architecture and no file format."""
