#pragma once

#include "serve/catalogue.h"

namespace upslope::serve {

/// The body of a request for a video or for pictures, as JSON or as a form. Any fault in it throws a Refusal.
class Fields {
 public:
  /// An edit is a request to /v1/images/edits, where the input `image` has that name.
  explicit Fields(const HttpRequest& request, bool is_edit = false);

  bool is_edit() const { return is_edit_; }
  Order order(bool is_video, const Catalogue& catalogue) const;
  /// The fields by which a client tells its jobs apart.
  Json labels() const;
  bool wants_urls() const;
  void require_no_response_format() const;

  /// Returns the message with each option spelled as the field of this request that set it.
  std::string reworded(const Message& message) const;
  /// The refusal blames the first option in the message that this request gave.
  Refusal refusal_for(const Message& message) const;

 private:
  void read_json(std::string_view body);
  void read_part(const HttpRequest::Part& part);
  void read_data_urls(const std::string& field, const Json& value);
  /// Returns the input that a field gives, or an empty string. field_of() does the reverse.
  std::string input_of(const std::string& field) const;
  std::string field_of(const std::string& input) const;
  void require_known() const;
  void require_one_of(const std::string& name, const std::vector<std::string>& allowed) const;
  void require_model(const Catalogue& catalogue) const;
  /// Returns the value of a field that holds a number or a word, or an empty string if it is absent.
  std::string text(const std::string& name) const;
  Arguments::Values settings(const Catalogue& catalogue) const;
  void read_size(Arguments::Values& flags) const;
  void read_length(Arguments::Values& flags, const Model& model) const;
  void read_format(Order& order) const;
  void read_count(Order& order) const;
  std::string field_behind(const std::string& flag) const;

  bool is_edit_;
  Json values_ = Json::object();
  Uploads uploads_;
};

}  // namespace upslope::serve
