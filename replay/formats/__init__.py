"""The files that outlive a release: sessions, recordings and bundles."""
