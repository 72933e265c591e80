# Writes crosstab_answers.csv, with R's survey. Run it in this folder.
library(survey)
data(api)
apiclus1$yes <- as.numeric(apiclus1$awards == "Yes")
clusters <- svydesign(~dnum, weights = ~pw, fpc = ~fpc, data = apiclus1)
raked <- calibrate(
  clusters, ~ stype + sch.wide, c(6194, 755, 1018, 5122), calfun = "raking", epsilon = 1e-12
)
designs <- list(clusters = clusters, raked = raked, jackknife = as.svrepdesign(clusters, mse = TRUE))
lines <- NULL
for (name in names(designs)) for (column in c("yes", "api00")) {
  design <- designs[[name]]
  # As a regression without an intercept, the groups' means come with their covariance.
  fit <- svyglm(reformulate("stype", column, intercept = FALSE), design)
  total <- svymean(reformulate(column), design)
  gaps <- svycontrast(fit, list(c(1, -1, 0), c(1, 0, -1), c(0, 1, -1)))
  lines <- rbind(lines, data.frame(
    design = name, column = column, figure = c("Total", "E", "H", "M", "E-H", "E-M", "H-M"),
    value = c(coef(total), coef(fit), coef(gaps)), se = c(SE(total), SE(fit), SE(gaps))
  ))
}
write.csv(lines, "crosstab_answers.csv", row.names = FALSE, quote = FALSE)
