ignored:
  # Debian and Ubuntu drop a package's old version with each security update, so a pin would rot.
  - DL3008
