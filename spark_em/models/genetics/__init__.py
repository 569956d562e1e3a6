"""Gene counting: genetic linkage and allele frequencies."""
