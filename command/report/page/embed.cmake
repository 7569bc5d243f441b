# Puts the page's files together into one string, in the source file that `page_template` names.
set(page_template ${CMAKE_CURRENT_BINARY_DIR}/page_template.cpp)

function(read_page_files variable)
  set(text "")
  foreach(name IN LISTS ARGN)
    set(path ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/${name})
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
    file(READ ${path} part)
    string(APPEND text "${part}")
  endforeach()
  set(${variable} "${text}" PARENT_SCOPE)
endfunction()

read_page_files(STYLE page.css)
read_page_files(LICENCE third_party/LICENSE)
read_page_files(LIBRARY third_party/chart.min.js)
read_page_files(SCRIPT common.js results.js timeline.js address_map.js demand.js main.js)
read_page_files(markup page.html)
string(CONFIGURE "${markup}" PAGE @ONLY)
file(CONFIGURE OUTPUT ${page_template} @ONLY CONTENT [[
#include <string_view>
namespace tally {
constexpr char kText[] = R"page(@PAGE@)page";
extern const std::string_view kPageTemplate(kText, sizeof kText - 1);
}
]])
