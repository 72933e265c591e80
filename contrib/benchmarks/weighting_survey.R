# R's survey as a contender of weighting.py, run by weighting_contenders.py.
# Arguments: folder, rows, "rake" or "calibrate", "raking" or "linear", and optionally two bounds.
suppressMessages(library(survey))
arguments <- commandArgs(trailingOnly = TRUE)
setwd(arguments[1])
rows <- as.integer(arguments[2])
bounds <- if (length(arguments) > 4) as.numeric(arguments[5:6]) else c(-Inf, Inf)

targets <- read.csv("targets.csv")
totals <- split(targets$wanted * rows, factor(targets$column, unique(targets$column)))
table <- as.data.frame(Map(function(name, wanted) {
  path <- paste0(name, ".bin")
  if (length(wanted) == 1) readBin(path, "double", rows)
  else factor(readBin(path, "integer", rows), seq_along(wanted) - 1)
}, names(totals), totals))
design <- svydesign(ids = ~1, weights = rep(1, rows), data = table)

if (arguments[3] == "rake") {
  margins <- Map(function(name, wanted) {
    setNames(data.frame(levels(table[[name]]), wanted), c(name, "Freq"))
  }, names(totals), totals)
  work <- function() {
    rake(design, lapply(names(totals), reformulate), margins, list(maxit = 1000, epsilon = 1e-10))
  }
} else {
  population <- c(rows, unlist(lapply(totals, function(t) if (length(t) == 1) t else t[-1])))
  work <- function() {
    calibrate(design, reformulate(names(totals)), unname(population), calfun = arguments[4],
              bounds = bounds, epsilon = 1e-10, maxit = 100)
  }
}

times <- c()
while (length(times) < 5 && sum(times) <= 3) {
  times <- c(times, system.time(result <- work())[["elapsed"]])
}
writeBin(as.numeric(weights(result)), "weights.bin")
status <- "/proc/self/status"
peak <- if (file.exists(status)) gsub("\\D", "", grep("VmHWM", readLines(status), value = TRUE)) else NaN
cat(min(times), as.numeric(peak) * 1024 / 1e6, "\n")
