#include "upslope/train/report_page.h"

#include <algorithm>
#include <charconv>
#include <fstream>

#include "upslope/io/mapped_file.h"
#include "upslope/io/pending_file.h"
#include "upslope/train/data/folders.h"
#include "upslope/train/earlier_files.h"
#include "upslope/train/run_log.h"

namespace upslope::train {
namespace {

namespace fs = std::filesystem;

constexpr const char* page_name = "report.html";
constexpr std::string_view page_start = "<!doctype html>\n<meta name=\"generator\" content=\"upslope train\">\n";
constexpr size_t most_sample_bytes = size_t{128} << 20;
constexpr size_t most_points = 100;

constexpr std::string_view page_head = R"(<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<style>
  :root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
  body { max-width: 70em; margin: 2em auto; padding: 0 1em }
  .row { display: flex; flex-wrap: wrap; gap: 1em; align-items: start }
  figure { margin: 0 }
  img, video { max-width: min(22em, 100%) }
  svg { width: 32em; max-width: 100% }
  svg text { font-size: 12px; fill: currentColor }
  svg path { fill: none; stroke: gray }
  polyline { fill: none; stroke: #2b7bd6; stroke-width: 1.5 }
  circle { fill: #2b7bd6 }
  th { text-align: left; font-weight: normal; padding-right: 2em }
</style>
)";

std::string escaped_html(std::string_view text) {
  std::string html;
  for (const char c : text)
    html +=
        std::string_view("&<>\"'").find(c) == std::string_view::npos ? std::string(1, c) : fmt::format("&#{};", int{c});
  return html;
}

std::string in_base64(std::string_view bytes) {
  constexpr std::string_view digits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string text;
  for (size_t first = 0; first < bytes.size(); first += 3) {
    const std::string_view group = bytes.substr(first, 3);
    uint32_t bits = 0;
    for (size_t i = 0; i < group.size(); ++i) bits |= uint32_t{static_cast<uint8_t>(group[i])} << (16 - (8 * i));
    for (size_t i = 0; i < 4; ++i) text += i <= group.size() ? digits[(bits >> (18 - (6 * i))) & 63] : '=';
  }
  return text;
}

struct CurvePoint {
  double step;
  double value;
};
using Curves = std::map<std::string, std::vector<CurvePoint>>;

Curves read_curves(const fs::path& log) {
  Curves curves;
  std::ifstream file(log);
  for (std::string line; std::getline(file, line);) {
    const Json entry = Json::parse(line, nullptr, false);
    if (!entry.contains("step")) continue;
    for (const auto& [name, value] : entry.items()) {
      if (value.is_number()) curves[name].push_back({entry["step"].get<double>(), value.get<double>()});
    }
  }
  return curves;
}

/// Replaces each run of points by its mean. One step's loss depends mostly on its noise level.
std::vector<CurvePoint> averaged(std::span<const CurvePoint> points, size_t run) {
  std::vector<CurvePoint> means;
  for (size_t first = 0; first < points.size(); first += run) {
    const auto own = points.subspan(first, std::min(run, points.size() - first));
    CurvePoint& mean = means.emplace_back();
    for (const auto& [step, value] : own) {
      mean.step += step / static_cast<double>(own.size());
      mean.value += value / static_cast<double>(own.size());
    }
  }
  return means;
}

std::string chart_of(std::string_view title, std::span<const CurvePoint> all) {
  const size_t run = ((all.size() - 1) / most_points) + 1;
  const std::vector<CurvePoint> points = averaged(all, run);
  const auto [lowest, highest] = std::ranges::minmax(points, {}, &CurvePoint::value);
  std::string line;
  std::string dots;
  for (const auto& [step, value] : points) {
    const double x = 70 + (400 * step / all.back().step);
    const double y =
        highest.value > lowest.value ? 190 - (180 * (value - lowest.value) / (highest.value - lowest.value)) : 10;
    line += fmt::format("{:.1f},{:.1f} ", x, y);
    dots += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="{}"><title>step {:.0f}: {:.4g}</title></circle>)", x, y,
                        points.size() > 50 ? 1 : 3, step, value);
  }
  return fmt::format(R"(<figure><figcaption>{0}{1}</figcaption><svg viewBox="0 0 480 220" role="img" aria-label="{0}">
<path d="M70 5V200H475"/><text x="64" y="14" text-anchor="end">{2:.4g}</text>
<text x="64" y="194" text-anchor="end">{3:.4g}</text><text x="70" y="215">0</text>
<text x="475" y="215" text-anchor="end">step {4:.0f}</text><polyline points="{5}"/>{6}</svg></figure>
)",
                     title, run > 1 ? fmt::format(", as the mean of each {} steps", run) : "", highest.value,
                     lowest.value, all.back().step, line, dots);
}

std::string charts_of(const Curves& curves) {
  std::string html = "<h2>Curves</h2>\n<div class=\"row\">\n";
  for (const auto& [name, title] : {std::pair{"loss", "Loss"},
                                    {"validation_loss", "Validation loss"},
                                    {"grad_norm", "Gradient norm"},
                                    {"learning_rate", "Learning rate"}}) {
    if (curves.contains(name)) html += chart_of(title, curves.at(name));
  }
  return html + "</div>\n";
}

std::string figure_of(const fs::path& sample) {
  const std::string data = in_base64(MappedFile(sample).text());
  const std::string name = escaped_html(sample.filename().native());
  const std::string element =
      sample.extension() == ".png"
          ? fmt::format(R"(<img alt="{}" src="data:image/png;base64,{}">)", name, data)
          : fmt::format(R"(<video controls loop muted src="data:video/mp4;base64,{}"></video>)", data);
  return fmt::format("<figure>{}<figcaption>{}</figcaption></figure>\n", element, name);
}

/// Writes the latest step's samples first. If they are too large together, only every so many steps are shown.
void write_samples(PendingFile& page, const fs::path& folder, const PageHeading& heading) {
  std::map<int64_t, std::vector<fs::path>, std::greater<>> by_step;
  size_t bytes = 0;
  std::error_code missing;
  for (const auto& entry : fs::directory_iterator(folder, missing)) {
    const std::string name = entry.path().filename();
    const bool is_sample = name.starts_with("step-") && (name.ends_with(".png") || name.ends_with(".mp4"));
    int64_t step = -1;
    if (is_sample && entry.is_regular_file()) std::from_chars(&name[name.find('-') + 1], &name[name.size()], step);
    if (step < 0) continue;
    by_step[step].push_back(entry.path());
    bytes += entry.file_size();
  }
  if (by_step.empty()) return;
  page.write("<h2>Samples</h2>\n<ol start=\"0\">\n");
  for (const std::string& prompt : heading.prompts) page.write("<li>" + escaped_html(prompt) + "</li>\n");
  page.write("</ol>\n");
  const size_t stride = (bytes / most_sample_bytes) + 1;
  if (stride > 1)
    page.write(fmt::format("<p>One in {} of the steps in {}/ is shown.</p>\n", stride, samples_folder_name));
  size_t count = 0;
  for (auto& [step, files] : by_step) {
    if (count++ % stride != 0) continue;
    std::ranges::sort(files, {}, [](const fs::path& file) { return std::pair(file.native().size(), file); });
    page.write(fmt::format("<h3>Step {}</h3>\n<div class=\"row\">\n", step));
    for (const fs::path& file : files) page.write(figure_of(file));
    page.write("</div>\n");
  }
}

std::string table_of(const Json& recipe) {
  std::string html = "<h2>Recipe</h2>\n<table>\n";
  for (const auto& [name, value] : recipe.items()) {
    const std::string text = value.is_string() ? value.get<std::string>() : value.dump();
    html += fmt::format("<tr><th>{}</th><td>{}</td></tr>\n", name, escaped_html(text));
  }
  return html + "</table>\n";
}

}  // namespace

void require_own_page(const fs::path& folder) {
  const fs::path page = folder / page_name;
  if (!lexists(page)) return;
  std::error_code broken;
  if (!fs::is_regular_file(page, broken) || !MappedFile(page).text().starts_with(page_start)) refuse_to_replace(page);
}

void write_report_page(const fs::path& folder, const PageHeading& heading, const Json& recipe) {
  PendingFile page(folder / page_name, "--output_dir");
  page.write(fmt::format("{0}{1}<title>{2}</title>\n<h1>{2}</h1>\n<p>Fine-tuned from {3}.</p>\n", page_start, page_head,
                         escaped_html(heading.title), escaped_html(heading.model)));
  page.write(charts_of(read_curves(folder / log_file_name)));
  write_samples(page, folder / samples_folder_name, heading);
  page.write(table_of(recipe));
  page.commit();
}

}  // namespace upslope::train
