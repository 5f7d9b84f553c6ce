# The installed packages' Python and C++ headers, without near-duplicate files. For a GPU that has no network.
name: site_packages
sources:
  site_packages:
    python: site_packages
