#include "server/store/postgres/postgres_lease.h"

#include <glog/logging.h>

#include <algorithm>
#include <utility>

#include "absl/random/random.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "common/text.h"
#include "server/store/boot_clock.h"
#include "server/store/checked_store.h"

namespace towline::postgres {
namespace {

// How long the server may be silent, for statements that should take no time.
constexpr absl::Duration kPatience = absl::Seconds(4);
constexpr absl::Duration kPatienceToRelease = absl::Seconds(1);

// Version 1. Pages are stored as they are: compressing them would halve the rate of large commits.
// Rows come and go quickly, so vacuum does not wait for a share of the table to be dead.
constexpr char kCreateTables[] = R"(
    DO $$ BEGIN
      PERFORM pg_advisory_xact_lock(hashtext('towline'));
      IF to_regclass('towline_lease') IS NOT NULL THEN RETURN; END IF;
      CREATE TABLE towline_lease (
        format_version bigint NOT NULL,
        epoch bigint NOT NULL,
        token bigint PRIMARY KEY,
        application text NOT NULL,
        name text NOT NULL,
        expires timestamptz NOT NULL);
      INSERT INTO towline_lease VALUES (1, 0, 0, '', '', '-infinity');
      CREATE TABLE towline_rows (
        id bigint PRIMARY KEY,
        owner bigint NOT NULL,
        record_checksum bigint NOT NULL,
        page_checksum bigint NOT NULL,
        record bytea NOT NULL,
        page bytea NOT NULL)
        WITH (autovacuum_vacuum_scale_factor = 0.02, toast.autovacuum_vacuum_scale_factor = 0.02);
      ALTER TABLE towline_rows ALTER record SET STORAGE EXTERNAL, ALTER page SET STORAGE EXTERNAL;
      CREATE TABLE towline_blobs (
        sha256 bytea PRIMARY KEY,
        size bigint NOT NULL,
        draft bigint NOT NULL UNIQUE);
      CREATE TABLE towline_blob_pieces (
        draft bigint,
        start bigint,
        data bytea NOT NULL,
        PRIMARY KEY (draft, start))
        WITH (toast.autovacuum_vacuum_scale_factor = 0.02);
      ALTER TABLE towline_blob_pieces ALTER data SET STORAGE EXTERNAL;
    END $$)";

// Only the holder of the lease upgrades, since an earlier release may be active until then. Secrets
// have a table of their own, which is small, and so quick to vacuum or to rewrite. Statistics would
// keep samples of them.
constexpr char kUpgradeTables[] = R"(
    DO $upgrade$ BEGIN
      UPDATE towline_lease SET format_version = 2 WHERE format_version = 1;
      IF NOT FOUND THEN RETURN; END IF;
      CREATE TABLE towline_secrets (id bigint PRIMARY KEY, record bytea NOT NULL)
        WITH (autovacuum_vacuum_threshold = 0, autovacuum_vacuum_scale_factor = 0);
      ALTER TABLE towline_secrets ALTER record SET STORAGE EXTERNAL, ALTER record SET STATISTICS 0;
    END $upgrade$)";
static_assert(kFormatVersion == 2, "Add the upgrade to the new version.");

constexpr char kHasOwnSearchPath[] =
    "SELECT FROM pg_settings WHERE name = 'search_path' AND source IN ('client', 'session')";

constexpr char kFindSchema[] =
    "SELECT relnamespace::regnamespace || '.' FROM pg_class WHERE oid = 'towline_lease'::regclass";

// A session that was frozen or cut off in the middle of a statement would keep the fence's lock,
// even if it was this coordinator's own. An idle one has no lock, and a pooler may be lending it
// out.
constexpr char kEndSessions[] = R"(
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE application_name = $1 AND usename = current_user AND state <> 'idle'
      AND pid <> pg_backend_pid())";

constexpr char kTake[] = "UPDATE towline_lease SET token = " TOWLINE_TOKEN R"(,
      epoch = epoch + 1, application = $2, name = $3,
      expires = clock_timestamp() + $4 * interval '1 ms'
    WHERE application = $2 OR expires <= clock_timestamp() RETURNING epoch)";

constexpr char kRenew[] = R"(
    UPDATE towline_lease SET expires = clock_timestamp() + $2 * interval '1 ms'
    WHERE token = )" TOWLINE_TOKEN " RETURNING epoch";

// The end of a lease that is asked for now: the database starts counting later.
int64_t EndOfNextLease(absl::Duration length) {
  return NanosSinceBoot() + absl::ToInt64Nanoseconds(length);
}

Value Millis(absl::Duration time) { return Value::Number(absl::ToInt64Milliseconds(time)); }

}  // namespace

Lease::Lease(const std::string& url, std::string name, absl::Duration length)
    : name_(std::move(name)),
      length_(length),
      database_{.url = url, .application = absl::StrCat("towline ", RandomId())},
      connection_(database_) {}

// The search path counts only here. Behind a pooler, another client can change it at any time.
absl::Status Lease::FindTables() {
  TOWLINE_ASSIGN_OR_RETURN(const Rows own_path, connection_.Run(kHasOwnSearchPath));
  if (own_path.size() == 0 && absl::StrContains(connection_.options(), "search_path")) {
    return absl::FailedPreconditionError(
        "PostgreSQL was not given the search_path in the URL's options, so this could be another "
        "coordinator's store. Behind a pooler, use a role of its own, with ALTER ROLE ... SET "
        "search_path");
  }
  TOWLINE_RETURN_IF_ERROR(connection_.Run(kCreateTables).status());
  TOWLINE_ASSIGN_OR_RETURN(const Rows schema, connection_.Run(kFindSchema));
  database_.schema = std::string(schema.Bytes(0, 0));
  description_ = connection_.Describe();
  return absl::OkStatus();
}

absl::Status Lease::Acquire() {
  Release();
  if (database_.schema.empty()) TOWLINE_RETURN_IF_ERROR(FindTables());
  // The version comes alone, since a later one may have other columns.
  TOWLINE_ASSIGN_OR_RETURN(
      const Rows format,
      connection_.Run("SELECT format_version FROM towline_lease", {}, kPatience));
  if (format.size() != 1) {
    return absl::DataLossError(absl::StrCat("the table towline_lease of ", description_,
                                            " must have one row; restore a backup"));
  }
  TOWLINE_RETURN_IF_ERROR(CheckFormatVersion(description_, format.Number(0, 0)));

  TOWLINE_ASSIGN_OR_RETURN(
      const Rows holder,
      connection_.Run("SELECT application, name, (expires > clock_timestamp())::int::bigint "
                      "FROM towline_lease",
                      {}, kPatience));
  if (holder.size() == 1 && !holder.Bytes(0, 0).empty()) {
    if (holder.Bytes(0, 0) != database_.application && holder.Number(0, 2) != 0) {
      return absl::UnavailableError(absl::StrCat("the active coordinator is ", holder.Bytes(0, 1)));
    }
    const Value predecessor = Value::Text(holder.Bytes(0, 0));
    TOWLINE_RETURN_IF_ERROR(connection_.Run(kEndSessions, {&predecessor}, kPatience).status());
  }

  // Random, not the epoch: a database that was restored or failed over may count an epoch twice.
  const int64_t number = absl::Uniform<int64_t>(absl::BitGen(), 1, INT64_MAX);
  const Value token = Value::Number(number);
  const Value application = Value::Text(database_.application);
  const Value name = Value::Text(name_);
  const Value length = Millis(length_);
  const int64_t end_nanos = EndOfNextLease(length_);
  TOWLINE_ASSIGN_OR_RETURN(
      const Rows taken, connection_.Run(kTake, {&token, &application, &name, &length}, kPatience));
  if (taken.size() == 0) return absl::UnavailableError("another standby has just taken over");
  if (format.Number(0, 0) < kFormatVersion) {
    TOWLINE_RETURN_IF_ERROR(connection_.Run(kUpgradeTables, {}, kPatience).status());
  }
  token_ = number;
  end_nanos_ = end_nanos;
  released_ = std::make_unique<absl::Notification>();
  renewer_ = std::thread(&Lease::KeepRenewing, this);
  return absl::OkStatus();
}

void Lease::KeepRenewing() {
  const Value mine = token();
  const Value length = Millis(length_);
  // Once it has lapsed nothing is served, and a standby had better have it.
  while (!released_->WaitForNotificationWithTimeout(length_ / 4) && Left() > absl::ZeroDuration()) {
    const int64_t end_nanos = EndOfNextLease(length_);
    const absl::StatusOr<Rows> renewed =
        connection_.Run(kRenew, {&mine, &length}, std::min(kPatience, length_));
    LOG_IF(WARNING, !renewed.ok()) << "Cannot renew the lease: " << renewed.status().message();
    if (!renewed.ok()) continue;
    end_nanos_ = renewed->size() == 0 ? 0 : end_nanos;
    if (renewed->size() == 0) return;
  }
}

void Lease::Release() {
  if (!renewer_.joinable()) return;
  released_->Notify();
  renewer_.join();
  end_nanos_ = 0;
  // Otherwise it lapses by itself.
  const Value mine = token();
  const Value none = Millis(absl::ZeroDuration());
  if (connection_.connected())
    connection_.Run(kRenew, {&mine, &none}, kPatienceToRelease).IgnoreError();
}

absl::Duration Lease::Left() const { return absl::Nanoseconds(end_nanos_ - NanosSinceBoot()); }

}  // namespace towline::postgres
