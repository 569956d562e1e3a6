"""The start of a mixture of many components: k-means with surplus clusters, which then merge."""
