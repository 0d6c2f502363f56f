"""The HEP Statistics Serialization Standard, in the dialect of ROOT 6.40."""
