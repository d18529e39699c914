"""The frameworks' private names, and the small pieces that every folder shares."""
