# Usage: Rscript real_tables.R DIRECTORY RANDOM_START_COUNT
#
# Writes public tables to DIRECTORY as CSV files, and lists them in cases.json, each with mclust's
# default fit and the best of its fits from random partitions.
suppressMessages(library(mclust))
arguments <- commandArgs(trailingOnly = TRUE)
directory <- arguments[1]
random_start_count <- as.integer(arguments[2])

load_table <- function(name, package, file = name) {
  tables <- new.env()
  data(list = file, package = package, envir = tables)
  tables[[name]]
}

define_case <- function(table, columns, structure, k) {
  list(rows = na.omit(as.data.frame(table)[columns]), structure = structure, k = k)
}

cases <- list(
  acidity = define_case(acidity, 1, "VVV", 3),
  airquality = define_case(airquality, 1:4, "VVV", 3),
  attitude = define_case(attitude, 1:7, "EEI", 3),
  banknote = define_case(banknote, 2:7, "VVV", 3),
  boston = define_case(MASS::Boston, c(5:8, 13, 14), "VVV", 3),
  cars93 = define_case(MASS::Cars93, c(5, 7, 13, 19, 25), "EEV", 2),
  cats = define_case(MASS::cats, 2:3, "VVV", 2),
  chorizon = define_case(cluster::chorSub, 1:10, "VEE", 3),
  diabetes = define_case(diabetes, 2:4, "VVV", 3),
  faithful = define_case(faithful, 1:2, "VVV", 3),
  galaxies = define_case(MASS::galaxies, 1, "VVV", 4),
  geyser = define_case(MASS::geyser, 1:2, "EEE", 4),
  gilgais = define_case(MASS::gilgais, 1:9, "VVV", 3),
  glass = define_case(MASS::fgl, 1:7, "EEE", 4),
  gvhd = define_case(load_table("GvHD.control", "mclust", "GvHD"), 1:4, "VVV", 5),
  iris = define_case(iris, 1:4, "VVV", 3),
  mcycle = define_case(MASS::mcycle, 1:2, "VVV", 3),
  pima = define_case(MASS::Pima.tr, 2:7, "VVV", 2),
  pluton = define_case(cluster::pluton, 1:4, "VEV", 3),
  quakes = define_case(quakes, 1:5, "VVV", 4),
  savings = define_case(LifeCycleSavings, 1:5, "VVI", 3),
  sonar = define_case(load_table("Sonar", "mlbench"), 1:60, "VVI", 4),
  sp500 = define_case(MASS::SP500, 1, "VVV", 3),
  states = define_case(state.x77, 1:8, "VVI", 3),
  swiss = define_case(swiss, 1:6, "EEE", 3),
  thyroid = define_case(thyroid, 2:6, "VVV", 3),
  usarrests = define_case(USArrests, 1:4, "VVV", 2),
  uscrime = define_case(MASS::UScrime, c(1, 3:16), "VVI", 3),
  vehicle = define_case(load_table("Vehicle", "mlbench"), 1:18, "VVV", 4),
  vowel = define_case(load_table("Vowel", "mlbench"), 2:10, "EEE", 6)
)

# The parameters of a fit, as JSON; null if mclust found the fit singular.
format_fit <- function(fit) {
  if (is.null(fit) || is.na(fit$loglik)) return("null")
  format_values <- function(values) paste0("[", toString(format(c(values), digits = 17)), "]")
  variance <- fit$parameters$variance
  sprintf(
    '{"weights": %s, "means": %s, "covariances": %s}',
    format_values(fit$parameters$pro),
    format_values(fit$parameters$mean),
    format_values(if (fit$d == 1) variance$sigmasq else variance$sigma)
  )
}

describe_case <- function(name, case) {
  write.csv(case$rows, file.path(directory, paste0(name, ".csv")), row.names = FALSE)
  is_univariate <- ncol(case$rows) == 1
  rows <- if (is_univariate) case$rows[[1]] else as.matrix(case$rows)
  model <- if (is_univariate) substr(case$structure, 1, 1) else case$structure
  default_fit <- Mclust(rows, G = case$k, modelNames = model, verbose = FALSE)
  random_fits <- lapply(seq_len(random_start_count), function(index) {
    me(rows, model, unmap(sample(rep_len(seq_len(case$k), NROW(rows)))), warn = FALSE)
  })
  log_likelihoods <- vapply(random_fits, function(fit) fit$loglik, 0)
  best_fits <- random_fits[head(order(-log_likelihoods), 10)]
  sprintf(
    '"%s": {"structure": "%s", "k": %d, "default": %s, "random": [%s]}',
    name, case$structure, case$k, format_fit(default_fit), toString(lapply(best_fits, format_fit))
  )
}

set.seed(0)
descriptions <- mapply(describe_case, names(cases), cases)
writeLines(c("{", paste(descriptions, collapse = ",\n"), "}"), file.path(directory, "cases.json"))
