#include "mpi/rendezvous.h"

#include <fmt/ranges.h>
#include <unistd.h>

#include <climits>
#include <cstdlib>
#include <numeric>

#include "mpi/pmix.h"
#include "upslope/core/error.h"

namespace upslope::mpi {
namespace {

using namespace pmix;

void check(Status status) {
  require<Error>(status == success || status == operation_succeeded,
                 "the ranks cannot be started: PMIx says {}. It needs the loopback interface",
                 PMIx_Error_string(status));
}

/// A PMIx info list, which holds values under the standard's keys.
class InfoList {
 public:
  InfoList() = default;
  InfoList(const InfoList&) = delete;
  InfoList& operator=(const InfoList&) = delete;
  ~InfoList() {
    PMIx_Data_array_destruct(&array_);
    PMIx_Info_list_release(list_);
  }

  void add(const char* key, const std::string& text) { check(PMIx_Info_list_add(list_, key, text.c_str(), string)); }
  void add(const char* key, uint32_t number) { check(PMIx_Info_list_add(list_, key, &number, uint32)); }
  void add_packed(const char* key, const std::string& text, Status (*pack)(const char*, char**)) {
    char* packed = nullptr;
    check(pack(text.c_str(), &packed));
    const Status status = PMIx_Info_list_add(list_, key, packed, regex);
    std::free(packed);
    check(status);
  }

  const Array& finish() {
    check(PMIx_Info_list_convert(list_, &array_));
    return array_;
  }

 private:
  void* list_ = PMIx_Info_list_start();
  Array array_{};
};

std::string host_name() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), HOST_NAME_MAX);
  return name.data();
}

void start_server(const std::string& folder) {
  setenv("PMIX_MCA_gds", "hash", 0);  // PMIx's other data store maps files at fixed addresses, which may be in use.
  InfoList info;
  info.add("pmix.srvr.tmpdir", folder);
  info.add("pmix.sys.tmpdir", folder);
  info.add("pmix.hname", host_name());
  const Array& array = info.finish();
  // The server needs no callbacks, since every rank is on this host.
  check(PMIx_server_init(nullptr, array.items, array.size));
}

void describe_job(const Process& job, int ranks, const std::string& folder) {
  std::vector<int> numbers(static_cast<size_t>(ranks));
  std::iota(numbers.begin(), numbers.end(), 0);
  const std::string everyone = fmt::to_string(fmt::join(numbers, ","));
  InfoList info;
  for (const char* key : {"pmix.univ.size", "pmix.job.size", "pmix.max.size", "pmix.local.size"}) {
    info.add(key, static_cast<uint32_t>(ranks));
  }
  info.add("pmix.lpeers", everyone);
  info.add_packed("pmix.nmap", host_name(), PMIx_generate_regex);
  info.add_packed("pmix.pmap", everyone, PMIx_generate_ppn);
  info.add("pmix.tmpdir", folder);
  info.add("pmix.nsdir", folder);
  const Array& array = info.finish();
  check(PMIx_server_register_nspace(job.job.data(), ranks, array.items, array.size, nullptr, nullptr));
}

}  // namespace

std::vector<std::vector<std::string>> host_rendezvous(int ranks, const std::string& folder) {
  start_server(folder);
  Process process{};
  fmt::format_to(process.job.data(), "upslope.{}", getpid());
  describe_job(process, ranks, folder);

  std::vector<std::vector<std::string>> variables;
  for (int rank = 0; rank < ranks; ++rank) {
    process.rank = static_cast<uint32_t>(rank);
    check(PMIx_server_register_client(&process, geteuid(), getegid(), nullptr, nullptr, nullptr));
    // The ranks use only shared memory. Probing for networks takes most of a second, and warns about each missing one.
    std::vector<std::string> own{"OMPI_MCA_pml=ob1",          "OMPI_MCA_btl=self,sm",
                                 "OMPI_MCA_osc=sm",           "OMPI_MCA_coll=basic,libnbc,self",
                                 "OMPI_MCA_accelerator=null", "OMPI_MCA_btl_sm_backing_directory=" + folder};
    // UCX and Open MPI would both patch mmap, which only networks need. UCX alone spends half a second on it.
    own.insert(own.end(), {"UCX_MEM_EVENTS=no", "OMPI_MCA_memory=^patcher"});
    // Open MPI aborts a rank once PMIx reports that this process has gone. The report is held back, by default for one
    // second, and rank 0 needs longer to save its work.
    own.emplace_back("PMIX_MCA_pmix_event_caching_window=10");
    char** given = nullptr;
    check(PMIx_server_setup_fork(&process, &given));
    for (char** variable = given; *variable != nullptr; ++variable) own.emplace_back(*variable);
    PMIx_Argv_free(given);
    variables.push_back(std::move(own));
  }
  return variables;
}

}  // namespace upslope::mpi
