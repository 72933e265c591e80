# Writes published_answers.csv with R's survey. Run it from this folder.
# Each case here has a namesake in test_as_published.py.
suppressMessages(library(survey))
read <- function(name) read.csv(file.path("..", "data", paste0(name, ".csv")))
answer <- function(case, design, formula, totals, ...) {
  weighted <- calibrate(design, formula, totals, calfun = "raking", epsilon = 1e-12, ...)
  mean <- svymean(~api00, weighted)
  data.frame(case, value = coef(mean), se = c(SE(mean)), greatest = max(weights(weighted)))
}

strat <- read("apistrat")
strat$band <- cut(strat$meals, c(-Inf, 25, 75, Inf), right = FALSE)
strat$square <- (strat$api99 - 631.9)^2 / 132.4^2
design <- svydesign(~1, strata = ~stype, weights = ~pw, data = strat)

clus <- read("apiclus1")
clus$schools <- ave(clus$id, clus$dnum, FUN = length)
clus$few <- (clus$schools < 10) / clus$schools
clus$many <- (clus$schools >= 10) / clus$schools
districts <- svydesign(~dnum, weights = ~pw, data = clus)

answers <- rbind(
  answer("bands", design, ~band, 6194 * c(1, 0.45, 0.26)),
  answer("sd", design, ~ api99 + square, 6194 * c(1, 631.9, 1)),
  answer("per", districts, ~ stype + few + many, c(6194, 755, 1018, 300, 240), aggregate.stage = 1)
)
write.csv(answers, "published_answers.csv", row.names = FALSE, quote = FALSE)
